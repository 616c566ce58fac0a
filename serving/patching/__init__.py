"""A patch series: reading, applying, editing and rebasing it."""
