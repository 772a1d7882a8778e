"""GGUF, which llama.cpp and Ollama run. Only `modelfile` works without the gguf extra."""
