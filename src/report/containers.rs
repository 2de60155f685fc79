//! What an admin is told of Docker's containers when the gate stops confining them.

use crate::container::api::{self, Listed};
use crate::host::journal::OrWarn;
use crate::policy::world::World;
use crate::text::list;

/// `None` if there are none.
pub fn names_where(containers: &[Listed], is_wanted: impl Fn(&Listed) -> bool) -> Option<String> {
    let wanted = containers.iter().filter(|container| is_wanted(container));
    let names: Vec<String> = wanted.map(Listed::name).collect();
    (!names.is_empty()).then(|| list(names))
}

fn existing(world: &World) -> Vec<Listed> {
    if !world.containers.are_followed || !api::is_running() {
        return Vec::new();
    }
    api::list().or_warn().unwrap_or_default()
}

/// For an audit, a pause, or when the proxy is taken out.
pub fn widened(world: &World) -> Option<String> {
    let names = names_where(&existing(world), Listed::was_widened)?;
    Some(format!(
        "These containers asked for a number of GPUs, and the proxy had Docker offer them all. \
         Unless the gate confines them, they see every GPU: {names}. Create them again to end \
         that."
    ))
}

/// For when the proxy is taken out.
pub fn using_the_proxy(world: &World) -> Option<String> {
    let names = names_where(&existing(world), Listed::runs_with_the_socket)?;
    Some(format!(
        "These containers may have the proxy's socket mounted, and cannot reach Docker until they \
         are restarted: {names}."
    ))
}
