"""The built-in routing policies, one to a module, and the loading of users' own."""
