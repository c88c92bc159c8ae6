# The stages of scripts/test that install Quaver as a user would.

# A C program builds against the installed headers and library, found by pkg-config.
test_install() {
    local prefix=$root/build/installed flags
    build test "$cuda_option"
    rm -rf "$prefix"
    meson install -C build/test --quiet --no-rebuild --destdir "$prefix"
    local pc_folder
    pc_folder=$(dirname "$(find "$prefix" -name quaver.pc)")
    read -ra flags < <(PKG_CONFIG_SYSROOT_DIR=$prefix PKG_CONFIG_PATH=$pc_folder \
        pkg-config --keep-system-cflags --keep-system-libs --cflags --libs quaver)
    "${CC:-cc}" examples/quickstart.c "${flags[@]}" -o "$prefix/quickstart"
    LD_LIBRARY_PATH=$pc_folder/.. "$prefix/quickstart" | grep 'int8 gives -0.7. 5.0'
}

# As a user would: an isolated build, into an environment that has no torch.
test_pip_install() {
    local clean=$root/build/clean-venv
    need_venv
    "$python" -m venv --clear "$clean"
    quietly "$clean/bin/python" -m pip install --config-settings=setup-args="$cuda_option" .
    "$clean/bin/python" -I -c 'import quaver; print(quaver.info())'
    "$clean/bin/quaver" info
}
