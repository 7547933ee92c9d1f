"""What an operator sees: status, metrics and the web page."""
