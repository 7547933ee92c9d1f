"""The typed settings that the supervisor hands to children.

A struct whose fields have descriptions is also a section of the config file, and its page in the docs is
generated from them.
"""
