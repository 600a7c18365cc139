"""What every dialect shares: values, ops, types, indices, text, rewriting and passes."""
