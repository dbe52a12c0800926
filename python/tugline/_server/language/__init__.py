"""OpenAI's protocol, for models that read text."""
