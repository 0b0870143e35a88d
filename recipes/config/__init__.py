"""What a recipe may say, and where its settings come from."""
