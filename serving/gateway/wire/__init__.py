"""Connections to clients and to engines, with their events and deadlines."""
