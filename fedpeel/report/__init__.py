"""What people see: the terminal, pages and figures. All of it is made from run folders alone."""
