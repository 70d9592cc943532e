"""What only PyTorch needs: autograd, operators and tensor subclasses. Imported on first use."""
