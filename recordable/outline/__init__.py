"""What a checkpoint holds, as a tree to show and compare. It knows no codec, so it imports no stored class."""
