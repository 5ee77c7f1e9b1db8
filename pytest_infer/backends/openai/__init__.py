"""Backend `openai`: a server with the API of OpenAI, such as vLLM, TensorRT-LLM or llama.cpp."""
