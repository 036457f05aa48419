//! The wheel's `omnistage` command. The program itself cannot start without the right libtorch, nor say why not, so
//! this checks for it first, and then becomes the program.

use std::convert::Infallible;
use std::env;
use std::error::Error;
use std::ffi::{CStr, OsStr, c_char, c_ulong};
use std::iter::successors;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

const TORCH: &str = "2.11.0";
const PROGRAM: &str = "omnistage/omnistage";

fn main() -> ExitCode {
    let Err(error) = launch();
    eprintln!("error: {error}");
    ExitCode::FAILURE
}

fn launch() -> Result<Infallible, Box<dyn Error>> {
    let (prefix, packages) = prefixes()
        .into_iter()
        .find_map(|prefix| own_packages(&prefix).map(|packages| (prefix, packages)))
        .ok_or("this command is not in the environment that it was installed in: link to it, or install it again")?;
    let python = python(&prefix, &packages);
    let cure = format!("Run: {} -m pip install torch=={TORCH}", python.display());

    let with_torch = |folder: PathBuf| Some((torch_version(&folder)?, folder));
    let (version, holder) = with_torch(packages.clone())
        .or_else(|| import_path(&python).into_iter().find_map(with_torch))
        .ok_or_else(|| format!("omnistage needs torch {TORCH}, and {} has no torch. {cure}", packages.display()))?;
    if version.split('+').next() != Some(TORCH) {
        return Err(format!("omnistage needs torch {TORCH}, and {} has {version}. {cure}", holder.display()).into());
    }

    let program = packages.join(PROGRAM).canonicalize()?;
    let mut command = Command::new(&program);
    // The program finds a torch beside itself. The variable is the last resort, since ffmpeg inherits it.
    if program != holder.canonicalize()?.join(PROGRAM) {
        let ours = ["torch/lib", "nvidia/cu13/lib"].map(|folder| holder.join(folder));
        let given = env::var_os("LD_LIBRARY_PATH").filter(|paths| !paths.is_empty());
        let paths = ours.into_iter().chain(given.iter().flat_map(env::split_paths));
        command.env("LD_LIBRARY_PATH", env::join_paths(paths)?);
    }
    let error = command.args(env::args_os().skip(1)).exec();
    Err(format!("cannot start {}: {error}", program.display()).into())
}

/// Where the environment may be, likeliest first. pipx links to its `bin`, and uv may link from there to a cache.
fn prefixes() -> Vec<PathBuf> {
    const AT_EXECFN: c_ulong = 31;
    unsafe extern "C" {
        safe fn getauxval(key: c_ulong) -> *const c_char;
    }
    // SAFETY: the kernel gives every process the path that it was started by, as a C string.
    let started_as = OsStr::from_bytes(unsafe { CStr::from_ptr(getauxval(AT_EXECFN)) }.to_bytes());
    let follow = |link: &PathBuf| Some(link.parent()?.join(link.read_link().ok()?));
    let links: Vec<_> = successors(Some(Path::new(".").join(started_as)), follow).collect();
    links.iter().rev().filter_map(|link| link.parent()?.join("..").canonicalize().ok()).collect()
}

/// The folder that this wheel went into. With `--user`, several Pythons share a prefix, and the last install counts.
fn own_packages(prefix: &Path) -> Option<PathBuf> {
    let pythons = ["lib", "lib64"].into_iter().flat_map(|lib| prefix.join(lib).read_dir()).flatten().flatten();
    let folders = pythons.flat_map(|python| ["site-packages", "dist-packages"].map(|name| python.path().join(name)));
    // `--target` puts packages in the prefix itself.
    let folders = folders.chain([prefix.into()]);
    let dated = folders.filter_map(|folder| Some((folder.join(PROGRAM).metadata().ok()?.modified().ok()?, folder)));
    dated.max()?.1.canonicalize().ok()
}

/// The environment's own, or with `--user` one on the PATH, named as in `lib/python3.12/site-packages`.
fn python(prefix: &Path, packages: &Path) -> PathBuf {
    let name = packages.parent().and_then(Path::file_name).filter(|_| packages != prefix).unwrap_or("python3".as_ref());
    let own = prefix.join("bin").join(if prefix.join("pyvenv.cfg").exists() { "python".as_ref() } else { name });
    if own.exists() { own } else { name.into() }
}

/// pip installs no torch when it sees one elsewhere, as with `--system-site-packages`. Only Python knows where.
fn import_path(python: &Path) -> Vec<PathBuf> {
    let output = Command::new(python).args(["-c", r"import sys; print(*sys.path, sep='\n')"]).output();
    let text = output.map(|output| String::from_utf8_lossy(&output.stdout).into_owned()).unwrap_or_default();
    // The empty entry is the current folder, which is no place to load code from.
    text.lines().map(PathBuf::from).filter(|folder| folder.is_absolute()).collect()
}

fn torch_version(packages: &Path) -> Option<String> {
    let text = std::fs::read_to_string(packages.join("torch/version.py")).ok()?;
    let quoted = text.lines().find_map(|line| line.strip_prefix("__version__ = "))?;
    Some(quoted.trim_matches(['\'', '"']).into())
}
