"""XGrammar and llguidance behind one interface."""
