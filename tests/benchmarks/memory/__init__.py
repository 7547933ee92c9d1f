"""A frontend's peak memory, and the stalls that one request causes to others, on every route."""
