"""Turns a graph into a Plan, without touching a driver."""
