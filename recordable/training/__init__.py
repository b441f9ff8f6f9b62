"""What a training loop needs in order to stop and carry on exactly."""
