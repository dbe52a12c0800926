"""What every other package uses: errors, checks of arguments, and the native library."""
