"""The OpenAI API over embedded generators, which take token ids in and give token ids out."""
