"""A trial is ended just before it would do something that cannot be undone."""


class TrialEnded(BaseException):
    """Ends a trial. It is not an Exception, so that the user's own handlers let it through.

    Its argument follows "a trial would have", as in "deleted `/runs/checkpoint-4`".
    """
