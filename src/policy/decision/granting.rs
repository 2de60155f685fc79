//! The commands that make, extend and revoke grants.

use std::collections::BTreeSet;

use super::TAKE_OVER_AFTER;
use crate::error::{Error, Kind, Result};
use crate::policy::borrow::round;
use crate::policy::event::{LoggedGrant, What};
use crate::policy::lending::{self, Extension, Request};
use crate::policy::processes::check_enforcing;
use crate::policy::records::{Account, Grant};
use crate::policy::world::World;
use crate::policy::{cleanup, expiry};
use crate::text::printable;

pub enum WhichGrants {
    /// One of a group's grants stands for all of them.
    Ids(BTreeSet<u64>),
    /// All of one user's. A deleted account has no uid any more, and goes by its recorded name.
    Of { name: String, uid: Option<u32> },
    /// These, which must all be this user's.
    Own { ids: BTreeSet<u64>, uid: u32 },
}

pub fn grant(world: &mut World, request: &Request) -> Result<Vec<What>> {
    let first = lending::grant(request, world.last_grant_id + 1, world)?;
    let mut events = expiry::make_room_for(&first, world);
    for user in request.users() {
        world.last_grant_id += 1;
        let grant = Grant {
            id: world.last_grant_id,
            user: user.clone(),
            ..first.clone()
        };
        events.push(What::Grant {
            grant: LoggedGrant::of(&grant, world),
        });
        world.grants.push(grant);
    }
    Ok(events)
}

pub fn extend(
    world: &mut World,
    id: u64,
    extension: Extension,
    by: Account,
    is_admin: bool,
) -> Result<Vec<What>> {
    if !is_admin {
        check_owner(id, by.uid, world)?;
    }
    let longer = lending::extend(id, extension, world)?;
    let mut events = Vec::new();
    for at in 0..world.grants.len() {
        let grant = &world.grants[at];
        if grant.shared_id() != longer.shared_id() {
            continue;
        }
        if !is_admin {
            round::check_own_extension(grant, &longer, world)
                .map_err(|error| error.context(format!("cannot extend {grant}")))?;
        }
        world.grants[at] = Grant {
            id: grant.id,
            user: grant.user.clone(),
            ..longer.clone()
        };
        events.push(What::Extend {
            grant: LoggedGrant::of(&world.grants[at], world),
            by: by.clone(),
        });
    }
    Ok(events)
}

fn check_owner(id: u64, uid: u32, world: &World) -> Result<()> {
    let Some(grant) = world.grants.iter().find(|grant| grant.id == id) else {
        return Err(lending::unknown_grant(id));
    };
    if grant.user.uid != uid || world.is_orphaned(grant) {
        return Err(Error::new(
            Kind::NotAuthorized,
            format!("not authorized: {grant} is not yours"),
        )
        .fix("only root and members of gpu-admins may change other people's grants"));
    }
    Ok(())
}

impl WhichGrants {
    /// The id of each, and never none. One that is wrong makes all of it fail.
    fn ids(self, world: &World) -> Result<BTreeSet<u64>> {
        let ids_of = |is_wanted: &dyn Fn(&Grant) -> bool| -> BTreeSet<u64> {
            let grants = world.grants.iter().filter(|grant| is_wanted(grant));
            grants.map(|grant| grant.id).collect()
        };
        match self {
            Self::Ids(ids) | Self::Own { ids, .. } if ids.is_empty() => {
                Err(Error::invalid("name a grant"))
            }
            Self::Ids(ids) => {
                let mut shared = BTreeSet::new();
                for id in ids {
                    let named = world.shared_id_of(id);
                    shared.insert(named.ok_or_else(|| lending::unknown_grant(id))?);
                }
                Ok(ids_of(&|grant| shared.contains(&grant.shared_id())))
            }
            Self::Own { ids, uid } => {
                let mut own = BTreeSet::new();
                for id in ids {
                    // Listings show a group's id to all its members.
                    let members = ids_of(&|grant| grant.shared_id() == id && grant.user.uid == uid);
                    let id = members.first().copied().unwrap_or(id);
                    check_owner(id, uid, world)?;
                    own.insert(id);
                }
                Ok(own)
            }
            Self::Of { name, uid } => {
                let ids = ids_of(&|grant| match uid {
                    Some(uid) => grant.user.uid == uid,
                    None => grant.user.name == name,
                });
                if ids.is_empty() {
                    let message = format!("{} has no grant", printable(&name));
                    return Err(
                        Error::new(Kind::UnknownGrant, message).fix("`gpu-gate grants` lists them")
                    );
                }
                Ok(ids)
            }
        }
    }
}

/// This also takes a grant that only the wall clock says is over, so that it cannot come back.
pub fn revoke(
    world: &mut World,
    which: WhichGrants,
    by: &Account,
    reason: &str,
    reclaim: bool,
) -> Result<Vec<What>> {
    lending::check_reason(reason)?;
    if reclaim {
        check_enforcing(world)?;
    }
    let ids = which.ids(world)?;
    let revoked: Vec<Grant> = world
        .grants
        .extract_if(.., |grant| ids.contains(&grant.id))
        .collect();
    let mut events = Vec::new();
    for grant in revoked {
        events.push(What::Revoke {
            grant: LoggedGrant::of(&grant, world),
            by: by.clone(),
            reason: reason.to_owned(),
        });
        let step = cleanup::first_step(&grant, reclaim);
        cleanup::add(world, Some(grant), &by.to_string(), step, TAKE_OVER_AFTER);
    }
    Ok(events)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::fixtures::{ALICE, BOB, HOUR, account, lend, request, world};
    use crate::policy::lending::Group;

    /// Grants 1 and 2 are the class's, and grant 3 is alice's own.
    fn with_class() -> World {
        let mut world = world("");
        let group = Some(Group {
            name: "class".to_owned(),
            other_members: vec![account(BOB)],
        });
        let request = Request {
            group,
            ..request(ALICE, "0,1")
        };
        grant(&mut world, &request).unwrap();
        lend(&mut world, ALICE, "2");
        world
    }

    fn ids_after_revoking(world: &mut World, which: WhichGrants) -> Result<Vec<u64>> {
        revoke(world, which, &account(0), "", false)?;
        Ok(world.grants.iter().map(|grant| grant.id).collect())
    }

    #[test]
    fn a_groups_grants_are_extended_and_revoked_as_one_by_any_of_their_ids() {
        for id in [1, 2] {
            let mut world = with_class();
            extend(&mut world, id, Extension::By(HOUR), account(0), true).unwrap();
            let terms = world.grants.iter();
            let terms = terms.map(|grant| (grant.user.uid, grant.end.left(&world.now)));
            assert_eq!(
                terms.collect::<Vec<_>>(),
                [(ALICE, 2 * HOUR), (BOB, 2 * HOUR), (ALICE, HOUR)]
            );
            let which = WhichGrants::Ids([id].into());
            assert_eq!(ids_after_revoking(&mut world, which), Ok(vec![3]));
        }
    }

    #[test]
    fn a_member_leaves_alone_and_the_groups_id_goes_on_working() {
        let mut world = with_class();
        let own = WhichGrants::Own {
            ids: [1].into(),
            uid: ALICE,
        };
        assert_eq!(ids_after_revoking(&mut world, own), Ok(vec![2, 3]));
        let which = WhichGrants::Ids([1, 3].into());
        assert_eq!(ids_after_revoking(&mut world, which), Ok(vec![]));
    }

    #[test]
    fn any_member_releases_their_own_part_by_the_groups_id() {
        let own = WhichGrants::Own {
            ids: [1].into(),
            uid: BOB,
        };
        assert_eq!(ids_after_revoking(&mut with_class(), own), Ok(vec![1, 3]));
    }

    #[test]
    fn one_wrong_id_among_several_revokes_nothing() {
        let mut world = with_class();
        let which = WhichGrants::Ids([3, 9].into());
        let error = ids_after_revoking(&mut world, which).unwrap_err();
        assert_eq!((error.kind, world.grants.len()), (Kind::UnknownGrant, 3));
    }
}
