"""What is special to Hugging Face transformers."""
