"""The HTTP side: OpenAI routes, the relay, tokenizing for generators and stored responses."""
