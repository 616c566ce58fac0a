"""Dense layers. A weight has `rows` output features and `columns` input features."""
