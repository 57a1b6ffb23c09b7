"""Does what torch's and ExecuTorch's traces do, without computing anew what has not changed."""
