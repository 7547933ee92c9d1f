"""Which prompt prefixes each worker is believed to hold."""
