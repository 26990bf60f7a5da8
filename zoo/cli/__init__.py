"""What the commands share: reading arguments, and showing errors."""
