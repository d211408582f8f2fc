"""Runs plans: replay, state, control flow and pipelining."""
