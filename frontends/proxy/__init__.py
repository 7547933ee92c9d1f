"""One request's life: select, send, first token, finish, with retries and resumption."""
