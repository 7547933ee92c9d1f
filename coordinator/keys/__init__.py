"""API keys that are added at run time, the usage ledger, and the budgets that follow from both."""
