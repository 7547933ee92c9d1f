"""Responses and jobs that every frontend shares, in SQLite or PostgreSQL."""
