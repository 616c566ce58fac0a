"""The numeric sweep: runs whole MoE layers on a real GPU, and compares each with float32."""
