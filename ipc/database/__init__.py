"""The store: one SQLite file or one PostgreSQL database, which frontends and the coordinator share."""
