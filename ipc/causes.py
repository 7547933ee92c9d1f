"""Why a request failed. The set is closed, because a cause is a metric's label."""

CLIENT_LEFT = 499  # the status of a request whose client hung up, which is no failure

CAUSES = {
    "bad_request": "Fleet refused the request",
    "invalid_api_key": "The API key is missing or not valid",
    "expired_api_key": "The API key has expired",
    "model_not_allowed": "The API key may not use the model",
    "forbidden": "The request is not allowed",
    "model_not_found": "The model does not exist",
    "not_found": "The route or the object does not exist",
    "too_large": "The request is too large",
    "rate_limit": "The API key is over a limit",
    "queue_full": "The queue is full",
    "queue_timeout": "The wait in the queue ran out",
    "load_timeout": "The model did not load in time",
    "model_failed": "The model failed to start",
    "model_stopped": "The model is stopped",
    "no_worker": "No worker can serve the model",
    "overloaded": "The frontend is overloaded",
    "draining": "The drain timeout ran out",
    "engine_refused": "The engine refused the request",
    "engine_busy": "The engine is busy",
    "engine_error": "The engine answered with an error",
    "worker_failed": "The worker broke off or cannot be reached",
    "timeout": "The worker took too long",
    "stream_cut": "The stream broke off and was not resumed",
    "frontend_lost": "The frontend died with the request",
    "fleet_error": "Fleet itself failed",
}
