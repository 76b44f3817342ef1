"""`LanguageModel`, and one module or folder for each family of them."""
