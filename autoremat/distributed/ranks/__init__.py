"""How ranks talk, agree on a plan and exchange tensors."""
