"""Requests and replies of the tasks other than generating text."""
