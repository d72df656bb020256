"""Text for users: pending reasons, job requests, explanations and settings."""
