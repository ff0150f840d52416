"""Real steps that leave no trace."""
