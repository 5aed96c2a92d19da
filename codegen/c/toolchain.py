MISSING_COMPILER = ""


def find_compiler():
    return "cc"
