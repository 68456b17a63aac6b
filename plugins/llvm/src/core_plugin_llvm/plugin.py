CORE_API = (1, 1)
