"""NVFP4 experts and their router. A pair is one (token, chosen expert), numbered token * top_k + choice."""
