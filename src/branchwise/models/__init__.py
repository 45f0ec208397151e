"""Loading Hugging Face and PEFT models, and the cards stored beside them."""
