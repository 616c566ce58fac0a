"""Probes of Llama 4's router weight, which scales each expert's input instead of its output."""
