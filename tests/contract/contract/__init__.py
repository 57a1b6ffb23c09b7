"""What every inexact rule, form and stand-in must keep of its original."""
