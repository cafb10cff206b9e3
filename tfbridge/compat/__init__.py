"""The only code that knows a trainer, or torch's or soundfile's private names."""
