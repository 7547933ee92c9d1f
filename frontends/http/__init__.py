"""HTTP's own formats: headers, JSON bodies, forms and server-sent events. No I/O."""
