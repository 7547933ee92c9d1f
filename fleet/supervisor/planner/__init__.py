"""The planner: a short-lived process that turns settings into a `Plan`.

Planning imports plug-ins and downloads models, which must not block the supervisor or stay in its memory. Planning
must also run the code that is installed now, which after an upgrade is newer than the supervisor's.
The supervisor imports only `client` and `messages`.
"""
