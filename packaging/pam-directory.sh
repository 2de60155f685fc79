#!/bin/sh
# Prints where PAM keeps its 64-bit modules. A host may have a second set, for 32-bit programs.
# Usage: pam-directory.sh MULTIARCH [ROOT]
for directory in "/usr/lib/$1" "/lib/$1" /usr/lib64 /lib64 /usr/lib /lib; do
    if [ -e "${2-}$directory/security/pam_permit.so" ]; then
        echo "$directory/security"
        exit
    fi
done
echo "PAM's modules were not found: name their directory with PAM_DIRECTORY=" >&2
exit 1
