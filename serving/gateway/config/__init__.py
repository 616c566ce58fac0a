"""The gateway's file and the keys: their schema, and following them as they change."""
