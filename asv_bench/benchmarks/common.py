import dfgpu


def backend_or_skip(name):
    """asv shows n/a for a parameter whose set-up raises NotImplementedError."""
    try:
        return dfgpu.get_backend(name)
    except dfgpu.DfgpuError as error:
        raise NotImplementedError(str(error)) from None
