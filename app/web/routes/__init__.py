"""The API routes, one module for each group. A route parses the request, resolves the tenant and calls the Ledger.

A route's `name` is its OpenAPI operation ID, and an endpoint's docstring is its OpenAPI description.
"""
