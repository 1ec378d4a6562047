//! Gives the library its installed name.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // It may have threads, so it must outlast a `dlclose`.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libtutti.so.0,-z,nodelete");
}
