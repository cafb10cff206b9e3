"""The only code that knows a trainer, or another library's private names."""
